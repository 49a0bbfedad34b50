"""Sends spans and metrics to their destinations, each once.

live, live_process              the process that exports a run as it goes
live_request                    what the run tells that process
destinations                    what a destination lacks of a run, for it and for `flowtape export`
file, endpoint                  the two kinds; `ledger` keeps what an endpoint has acknowledged
encode_protobuf, encode_json    the encodings
retry, errors                   one request, tried again; it goes over `http` or `grpc`
"""
