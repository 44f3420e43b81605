from . import main

main(prog_name="hashdb")
