from hw_reports.cli import main

main()
