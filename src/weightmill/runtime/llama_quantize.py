from weightmill.runtime.programs import run_program as run_program
