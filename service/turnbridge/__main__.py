from turnbridge.cli import app

app(prog_name="turnbridge")
