"""CPU, CUDA and Ascend behind one interface. Importing the package alone loads no torch."""
