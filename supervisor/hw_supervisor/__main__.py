from hw_supervisor.cli import main

main()
