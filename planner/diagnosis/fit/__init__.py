"""Whether a Hugging Face model fits a GPU, found by running its own code on a fake one."""
