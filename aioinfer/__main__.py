from aioinfer.cli.main import main

main()
