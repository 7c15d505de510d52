"""A FastAPI app around a saved model.

Run it with `MODEL=model EDGES=examples/friends.csv uvicorn --factory examples.serve:create_app`.
"""

import os
import threading

from fastapi import FastAPI
from fastapi.responses import JSONResponse

import nodeloom as nl


def create_app():
    app = FastAPI()
    predictor = nl.load(os.environ["MODEL"]).bind(nl.read(os.environ["EDGES"]))
    update_lock = threading.Lock()  # two concurrent updates would each lack the other's edges

    @app.exception_handler(nl.InputError)
    def report_error(request, error):
        return JSONResponse({"detail": str(error)}, 404 if isinstance(error, nl.UnknownNodeError) else 422)

    @app.get("/nodes/{id}")
    def predict_node(id: str):
        return predictor.predict_nodes([id]).row(0, named=True)

    @app.get("/score")
    def score_pair(source: str, target: str):
        return predictor.score_pairs([(source, target)]).row(0, named=True)

    @app.get("/recommendations/{id}")
    def recommend_targets(id: str, top: int = 10):
        return predictor.recommend_targets([id], top=top).to_dicts()

    @app.post("/edges")
    def add_edges(edges: list[tuple[str, str]]):
        nonlocal predictor
        with update_lock:  # queries use the old predictor until the new one is ready
            predictor = predictor.add_edges(edges).precompute()
            return {"nodes": predictor.graph.num_nodes}

    return app
