from coppice.cli import main

main()
