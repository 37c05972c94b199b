from hw_client.cli import main

main()
