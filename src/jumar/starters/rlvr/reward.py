def reward(response: str, row: dict) -> float:
    """Right and short is best. `row` has every column of the data."""
    if row["capital"] not in response:
        return 0.0
    return len(row["capital"]) / len(response)
