from llmconv.cli.start import start

start()
