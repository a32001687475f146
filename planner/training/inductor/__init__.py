"""Reading the code that a back end generates. Nothing else knows its form."""
