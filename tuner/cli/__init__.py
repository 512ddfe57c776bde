"""From a command line to a running job. Importing it does not import torch."""
