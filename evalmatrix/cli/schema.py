from evalmatrix.cli.common import app, print_json


@app.command()
def schema() -> None:
    """Print the JSON Schema of an experiment file, for editors."""
    from evalmatrix.files.schema import json_schema

    print_json(json_schema())
