from gpucast.cli.main import main

main()
