from llmconv.cli.main import main

main()
