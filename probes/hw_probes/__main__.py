from hw_probes.cli import main

main()
