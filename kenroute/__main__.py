from kenroute.cli.main import main

main()
