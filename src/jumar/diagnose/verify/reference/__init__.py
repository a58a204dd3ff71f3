"""The stock model, on a CPU, one sample at a time. It imports none of the code that it is a check on."""
