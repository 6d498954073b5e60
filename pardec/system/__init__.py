"""What any program needs of its machine: cache folders, safe writes, a progress bar and library versions."""
