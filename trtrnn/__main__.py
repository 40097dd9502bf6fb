from trtrnn.export.tools.cli import app

app(prog_name="trtrnn")
