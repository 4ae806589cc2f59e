from evograft.cli import main

main()
