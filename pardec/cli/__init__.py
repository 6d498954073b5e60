"""What the commands share: flags, the terminal, and how a command starts and ends."""
