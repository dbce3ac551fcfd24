from gym_cli import main

main()
