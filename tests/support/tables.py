"""Results to export, and text that tries a spreadsheet."""

CHANGED_BY_SPREADSHEETS = [
    *("=1+1", " =A1", "+49 30 1234", "- an item", "@SUM(1)", "'quoted'", "007", "12345678901234567890", "1.50", "1e5"),
    *("1,000", "5%", "$5", "(5)", "1/2", "3-1", "2024-01-05", "2024-01-05T06:00:00", "MAR1", "5 Jan", "1:30 PM"),
    *("true", "#N/A"),
]
LEFT_BY_SPREADSHEETS = ["42", "-5", "café 日本語 😀", 'a "b", c;\nd', "[1,2]", "May", "2 apples", "# A heading", "a=1"]


def result(index, **fields):
    indices = {"_ng_task_index": index, "_ng_rollout_index": 0}
    return {"responses_create_params": {"input": "Go."}, "response": {"output": []}, "reward": 1, **indices, **fields}
