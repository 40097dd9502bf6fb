from trtrnn.export.cli import app

app(prog_name="trtrnn")
