from ainode.cli import main

main()
