"""Every private name of PyTorch that planner uses, so that an upgrade breaks only here."""
