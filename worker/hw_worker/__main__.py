from hw_worker.cli import main

main()
