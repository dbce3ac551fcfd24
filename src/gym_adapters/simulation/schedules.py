"""A schedule starts the servers and the trainers, brings its troubles on them, and then leaves them in peace."""

import copy
import itertools
import math
from contextlib import ExitStack, closing
from contextvars import copy_context
from typing import Any

from attrs import evolve

from gym_adapters import asgi
from gym_adapters.simulation import seams
from gym_adapters.simulation.network import Network
from gym_adapters.simulation.observer import Observer, current_observer
from gym_adapters.simulation.plan import SERVERS, Plan
from gym_adapters.simulation.trainer import CONTROL_TOKEN, STEP_TIMEOUT, Trainer
from gym_adapters.simulation.workload import Adding, ByteTokenizer, ExportedAdding, SimulatedJudge, SimulatedPolicy
from gym_adapters.simulation.world import Party, World, current_party, settle

_POLICY = SimulatedPolicy(ByteTokenizer())  # It is copied, since trying a chat template out is slow.


def at_every_await(plan: Plan, trouble: str, stride: int = 1) -> int:
    """Run the plan once for each turn of the event loop, with the trouble in that turn. Returns the number of runs."""
    for turn in itertools.count(step=stride):
        troubled = evolve(plan, has_stages=True, troubles=((turn, trouble),))
        trace = Schedule(troubled, 0).run(f"{trouble!r} in turn {turn}")
        if f"FAULT: {trouble}" not in "".join(trace):
            break
    return turn // stride


class Schedule:
    def __init__(self, plan: Plan, seed: int) -> None:
        self._plan, self._world, self._stack = plan, World(seed, plan.hazards), ExitStack()
        self._observer, self._network = Observer(self._world, plan), Network(self._world)
        self._disk, self._policy = seams.Disk(self._stack), copy.copy(_POLICY)
        self._trainers = [Trainer(run, self._observer, self._disk, self._policy) for run in "ab"[: plan.runs]]

    def run(self, title: str) -> list[str]:
        with closing(self._world), self._stack:
            seams.install(self._stack, self._world, self._network, self._disk, has_stages=self._plan.has_stages)
            copy_context().run(self._run_to_the_verdict)
        if error := self._observer.verdict.exception():
            report = [repr(self._plan), *self._world.trace[-150:], f"{title}: {error}"]
            raise AssertionError("\n".join(report)) from error
        return self._world.trace

    def _run_to_the_verdict(self) -> None:
        world, observer = self._world, self._observer
        current_party.set(Party("simulator"))
        current_observer.set(observer)
        world.set_exception_handler(lambda loop, context: None)  # Killed parties leave errors that nobody reads.
        playing = world.spawn(world.new_party("simulator"), self._play())
        playing.add_done_callback(lambda _: settle(observer.verdict, playing.cancelled() or playing.exception()))
        observer.verdict.add_done_callback(lambda _: world.stop())
        world.call_later(600, observer.require, False, 1, "some groups never end")
        world.run_forever()
        for party in world.parties:
            world.kill(party)
        world.run_until_complete(world.when(lambda: not any(party.tasks for party in world.parties)))

    async def _play(self) -> None:
        for name in SERVERS[self._plan.setup]:
            self._start_server(name)
        for trainer in self._trainers:
            trainer.start()
        for turns, trouble in self._plan.troubles:
            await self._wait(until_turn=self._world.clock.turns + turns)
            if unfinished := [trainer for trainer in self._trainers if not trainer.is_done]:
                await self._bring(trouble, self._world.rng.choice(unfinished))
        self._world.note("faults stop")
        self._world.hazards = ()
        await self._wait(until_turn=math.inf)

    async def _wait(self, until_turn: float) -> None:
        """Or until every trainer is done."""
        clock, first, last = self._world.clock, self._trainers[0], self._trainers[-1]
        await self._world.when(lambda: clock.turns >= until_turn or (first.is_done and last.is_done))

    async def _bring(self, trouble: str, trainer: Trainer) -> None:
        world, rng, plan = self._world, self._world.rng, self._plan
        world.note(f"FAULT: {trouble} ({trainer.run})")
        match trouble:
            case "kill":
                self._restart_trainer(trainer, restores=rng.random() < 0.5)
            case "crash":  # Of the trainer and its servers, just after a checkpoint, which is then restored.
                previous = trainer.published
                trainer.order("checkpoint")
                await world.when(lambda: trainer.published is not previous or trainer.is_done)
                if not trainer.is_done:
                    for name in SERVERS[plan.setup] if plan.controls_servers else ():
                        self._restart_server(name, after=0.0)
                    self._restart_trainer(trainer, restores=True)
            case "kill a server":
                world.is_harmed = True
                self._restart_server(rng.choice(SERVERS[plan.setup]), after=rng.choice([0.001, 0.001, 0.3, 2.0]))
            case "replace the trainer":  # The old one runs on, as on a node that was given up for dead.
                if trainer.published and plan.controls_servers:
                    trainer.party.is_replaced = world.is_harmed = True
                    successor = self._trainers[0] = Trainer(trainer.run, self._observer, self._disk, self._policy)
                    successor.published, successor.must_restore = trainer.published, True
                    successor.start()
            case "cancel the block" | "cancel the call":
                trainer.cancel(trouble.split()[-1])
            case "outage" | "hang":
                engine = rng.choice(["policy", "judge"]) if plan.has_judge else "policy"
                outage, seconds = rng.choice(["refuses", "answers 429"]), rng.choice([0.3, 1.0, 1.0, 10.0])
                # A hang that ends while the engine is probed costs an attempt, so there must be one to spare.
                if trouble == "hang" or (plan.max_attempts > 1 and not world.outages and rng.random() < 0.15):
                    outage, seconds = "hangs", 45.0
                world.note(f"the {engine} {outage} for {seconds} s")
                world.outages[engine] = outage, world.time() + seconds
            case _:
                trainer.order(trouble)

    def _restart_trainer(self, trainer: Trainer, *, restores: bool) -> None:
        self._kill(trainer.party)
        trainer.must_restore |= restores and trainer.published is not None
        trainer.start()

    def _restart_server(self, name: str, after: float) -> None:
        if self._network.servers[name].is_alive:
            self._kill(self._network.servers[name])
            self._world.call_later(after, self._start_server, name)

    def _kill(self, victim: Party) -> None:
        self._world.note(f"{victim.name} is killed")
        self._world.kill(victim)
        self._disk.lose_unsynced()

    def _start_server(self, name: str) -> None:
        plan, root = self._plan, self._disk.root
        agent, model, resources = "http://agent.invalid", "http://model.invalid", "http://resources.invalid"
        options: dict[str, Any] = {"control_token": CONTROL_TOKEN, "checkpoint_root": root, "store": root / name}
        if name == "environment":
            app = asgi.environment_app(agent, resources if plan.setup == "typed" else None, **options)
        elif name == "agent":
            app = asgi.agent_app(model, resources, max_attempts=plan.max_attempts, step_timeout=STEP_TIMEOUT, **options)
        elif name == "model":
            app = asgi.model_app(self._policy, step_timeout=STEP_TIMEOUT, **options)
        else:
            options |= {"judges": {"judge": SimulatedJudge()}, "step_timeout": STEP_TIMEOUT}
            app = asgi.resources_app(ExportedAdding if plan.is_exported else Adding, **options)
        self._network.servers[name], self._network.apps[name] = self._world.new_party(name), app
