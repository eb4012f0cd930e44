"""`python -m slabcut`, which is the `slabcut` command."""

from slabcut.app.main import run_program

if __name__ == "__main__":
    run_program()
