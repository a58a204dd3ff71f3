def reward(response: str, row: dict) -> float:
    """1 for naming the capital within six words, and less for more. `row` has every column of the data."""
    if row["capital"] not in response:
        return 0.0
    return min(1.0, 6 / len(response.split()))
