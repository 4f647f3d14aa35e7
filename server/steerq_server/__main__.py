from steerq_server.cli import main

main()
