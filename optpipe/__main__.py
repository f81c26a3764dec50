from optpipe.cli import main

main()
