"""Forwards to `python -m tuner.cli.verify_vllm`."""

from tuner.cli.verify_vllm import main

if __name__ == "__main__":
    main()
