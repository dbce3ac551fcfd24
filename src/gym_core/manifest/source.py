"""What can be told of a workload's Python from its text. None of it is run."""

import ast
import warnings
from collections.abc import Iterator
from types import EllipsisType
from typing import NamedTuple

from gym_core.manifest.terms import AGENT_LOOP, DRIVER, EXTERNAL_LOOP, STOCK_AGENT, VERIFIER

UNKNOWN = "unknown"
FIXTURE = "VERIFIER_FIXTURE"

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Inference(NamedTuple):
    profile: str
    evidence: str


def parsed_source(content: bytes) -> ast.Module | SyntaxError:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(content)
    except SyntaxError as error:
        return error
    except (ValueError, RecursionError, MemoryError) as error:
        return SyntaxError(str(error) or "it is nested too deeply")


def function_in(scope: ast.Module | ast.ClassDef, name: str) -> _Function | None:
    return next((n for n in reversed(scope.body) if isinstance(n, _Function) and n.name == name), None)


def imports(module: ast.Module, package: str) -> bool:
    for node in module.body:
        names = [node.module or ""] if isinstance(node, ast.ImportFrom) else []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        if any(name.partition(".")[0] == package for name in names):
            return True
    return False


def packages_imported_by(module: ast.Module) -> set[str]:
    """Inside its functions too."""
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def parameters_of(function: _Function) -> list[str]:
    return [each.arg for each in (*function.args.args, *function.args.kwonlyargs)]


def is_for_nemo_gym(module: ast.Module) -> bool:
    """Some servers get all of NeMo Gym through another server's module."""
    starts_one = any(isinstance(node, ast.Attribute) and node.attr == "run_webserver" for node in ast.walk(module))
    return starts_one or imports(module, "nemo_gym")


def exports_fixture(module: ast.Module) -> bool:
    for node in module.body:
        match node:
            case ast.ImportFrom(names=names) if any((each.asname or each.name) == FIXTURE for each in names):
                return True
            case ast.Assign([ast.Name(name)], ast.Call(called)) | ast.AnnAssign(ast.Name(name), _, ast.Call(called)):
                if name == FIXTURE and _last_name(called) == "VerifierFixture":
                    return True
    return False


def infer_profile(driver: str | None, implementation: str, module: ast.Module | None) -> Inference:
    if driver:
        return Inference(DRIVER, "the config sets a rollout driver")
    if implementation == STOCK_AGENT:
        return Inference(VERIFIER, f"the agent is {STOCK_AGENT}")
    if module is None:
        return Inference(UNKNOWN, "the agent's entrypoint is absent or does not parse")
    if imports(module, "gym_adapters") and len(ours := _leaves(module, "Agent")) == 1:
        return _of_our_agent(module, ours[0])
    started = {
        node.func.value.id
        for node in ast.walk(module)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "run_webserver"
        if isinstance(node.func.value, ast.Name)
    }
    servers = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name in started]
    if len(servers) != 1:
        return Inference(UNKNOWN, "the agent's entrypoint has no single server class")
    return _of_their_agent(servers[0])


def _of_their_agent(server: ast.ClassDef) -> Inference:
    method = function_in(server, "responses")
    name = f"{server.name}.responses"
    if method is None:
        if "SimpleAgent" in map(_last_name, server.bases):
            return Inference(VERIFIER, f"{server.name} inherits SimpleAgent's loop")
        return Inference(UNKNOWN, f"{server.name} does not define responses")
    if _only_delegates(method):
        return Inference(UNKNOWN, f"{name} only delegates to its base class")
    raises = (node for node in ast.walk(method) if isinstance(node, ast.Raise))
    refusals = [node for node in raises if _last_name(getattr(node.exc, "func", node.exc)) == "NotImplementedError"]
    if not refusals:
        return Inference(AGENT_LOOP, f"{name} has a loop of its own")
    if _statements(method) == refusals:
        return Inference(EXTERNAL_LOOP, f"{name} only raises NotImplementedError")
    return Inference(UNKNOWN, f"{name} raises NotImplementedError among other code")


def _of_our_agent(module: ast.Module, agent: ast.ClassDef) -> Inference:
    method = next(filter(None, (function_in(each, "run") for each in _lineage(module, agent))), None)
    if method is None:
        return Inference(VERIFIER, f"{agent.name} inherits the stock loop")
    name, nodes = f"{agent.name}.run", list(ast.walk(method))
    if _only_delegates(method):
        return Inference(UNKNOWN, f"{name} only delegates to its base class")
    episode = method.args.args[1].arg if len(method.args.args) > 1 else None
    members = [n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == episode]
    if "model" in members or any(_calls_super(node, "run") for node in nodes):
        return Inference(AGENT_LOOP, f"{name} calls the model through its episode")
    if len(members) < sum(isinstance(node, ast.Name) and node.id == episode for node in nodes):
        return Inference(UNKNOWN, f"{name} passes its episode on to other code")
    return Inference(EXTERNAL_LOOP, f"{name} never calls the model itself")


def required_row_fields(module: ast.Module) -> list[str]:
    """The fields with no default of a `Resources` class's task, or of a NeMo Gym verifier's request."""
    classes = {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}
    if imports(module, "gym_adapters"):
        owners = _leaves(module, "Resources")
        hints = [_annotations(module, each).get("task") for each in owners]
        named = [_last_name(hint.annotation) for hint in hints if hint]
    else:
        methods = filter(None, (function_in(each, "verify") for each in classes.values()))
        named = list({_last_name(arg.annotation) for each in methods for arg in each.args.args if arg.arg == "body"})
    if len(named) != 1 or named[0] not in classes:
        return []
    model = classes[named[0]]
    may_rename = any("alias" in (text := ast.unparse(each)) or "before" in text for each in _lineage(module, model))
    return [
        name
        for name, field in ({} if may_rename else _annotations(module, model)).items()
        if _has_no_default(field) and name[0] != "_" and name not in ("response", "responses_create_params")
    ]


def _has_no_default(field: ast.AnnAssign) -> bool:
    if any(word in ast.unparse(field.annotation) for word in ("ClassVar", "default")):
        return False
    match field.value:
        case ast.Call(called, [] | [ast.Constant(value=EllipsisType())], keywords) if _last_name(called) == "Field":
            return not any((keyword.arg or "default").startswith("default") for keyword in keywords)
    return field.value is None


def _annotations(module: ast.Module, owner: ast.ClassDef) -> dict[str, ast.AnnAssign]:
    nodes = (node for each in reversed(list(_lineage(module, owner))) for node in each.body)
    return {n.target.id: n for n in nodes if isinstance(n, ast.AnnAssign) and isinstance(n.target, ast.Name)}


def _lineage(module: ast.Module, start: ast.ClassDef) -> Iterator[ast.ClassDef]:
    """The class, and its bases in the same file."""
    wanted = {start.name}
    for node in reversed(module.body[: module.body.index(start) + 1]):
        if isinstance(node, ast.ClassDef) and node.name in wanted:
            wanted |= set(map(_last_name, node.bases))
            yield node


def _leaves(module: ast.Module, base: str) -> list[ast.ClassDef]:
    """The classes that descend from `base`, and that no other in the file extends."""
    family, leaves = {base}, list[ast.ClassDef]()
    for node in module.body:
        if isinstance(node, ast.ClassDef) and (bases := family & set(map(_last_name, node.bases))):
            family.add(node.name)
            leaves = [*(each for each in leaves if each.name not in bases), node]
    return leaves


def _only_delegates(method: _Function) -> bool:
    match _statements(method):
        case [ast.Return(ast.Await(value) | value)]:
            return _calls_super(value, method.name)
    return False


def _calls_super(node: ast.AST | None, method: str) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("super")), name)):
            return name == method
    return False


def _statements(method: _Function) -> list[ast.stmt]:
    return method.body[1:] if ast.get_docstring(method) is not None else method.body


def _last_name(node: ast.expr | None) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", ""))
