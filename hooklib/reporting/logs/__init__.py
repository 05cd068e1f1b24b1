"""Reading the logs of other tools, and tables as people save them."""
