import os

from flask import Flask

app = Flask(__name__)


@app.get("/")
def index():
    return f"Hello from Flask, on {os.cpu_count()} CPUs\n"
