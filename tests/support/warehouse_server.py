"""fakesnow's server, with a log of queries, faults on demand, and results of several chunks.

It runs in .venv-fakesnow on the socket that warehouse.py hands it, and ends when its standard input closes.
"""

import asyncio
import base64
import gzip
import importlib
import json
import os
import re
import socket
import sys
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import jwt
import pyarrow as pa
import sqlglot
import uvicorn
from fakesnow import arrow, info_schema, rowtype
from fakesnow.converter import from_binding
from fakesnow.cursor import FakeSnowflakeCursor
from snowflake.connector.errors import ProgrammingError
from sqlglot import exp
from starlette.applications import Starlette
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

# As an attribute of the package, a function hides this module.
server = importlib.import_module("fakesnow.server")

FOLDER = Path(sys.argv[1])
CHANGE = re.compile(
    r"\s*(insert\s+into|update|delete\s+from|merge\s+into|copy\s+into|truncate(\s+table)?"
    r"|create\s+(or\s+replace\s+)?(table|(?P<view>view)))\s+(?P<name>[\w.\"]+)",
    re.IGNORECASE,
)
SELECT, SHOW = 0x1000, 0x4400
state = {
    "queries": [],
    "logins": [],
    "most_chunks_at_once": 0,
    "refuse_logins": False,
    "public_key": None,
    "delay": 0,
    "delay_matching": "",
    "chunk_delay": 0,
    "failing_chunks": 0,
    "last_session": 0,
    "expired_up_to": 0,
    "expiry_code": "390114",
    "busy_answers": 0,
    "refusals": [],
    "session_parameters": {},
    "user_zones": {},
    "canned": {},
    "kept_chunk_rows": None,
}
kept_results = {}
session_ids = {}
session_zones = {}
chunks_in_flight = set()
# The one session that is in a transaction, and since when it has been idle.
writer = {"token": None, "idle_since": None}
ABANDONED_AFTER = 3  # seconds; Snowflake waits five minutes
ended_tokens = set()
creating = asyncio.Lock()
# By a table's or view's last name: when it was last changed, and what a view reads and its SQL.
last_changes = {}
view_tables = {}
definitions = {}


def masked_timestamps(column, unmasked=arrow.timestamp_to_sf_struct):
    """fakesnow sends a NULL timestamp as a struct of nulls, where Snowflake sends a null struct."""
    column = column.combine_chunks()
    column = column.cast(pa.timestamp("us")) if column.type.unit == "s" else column
    struct = unmasked(column.fill_null(pa.scalar(0, column.type)))
    return pa.StructArray.from_arrays(struct.flatten(), fields=list(struct.type), mask=column.is_null())


def with_constraints(cursor, *arguments, unchecked=FakeSnowflakeCursor._execute, **options):
    """fakesnow takes a broken constraint for a fault of its own."""
    try:
        return unchecked(cursor, *arguments, **options)
    except duckdb.ConstraintException:
        raise ProgrammingError("NULL result in a non-nullable column", 100072, "22000") from None


def with_whole_seconds(described, describe=rowtype.describe_as_rowtype):
    """fakesnow rounds the values of a TIMESTAMP(0), as Snowflake does, but cannot describe it."""
    columns = describe([(name, kind.replace("TIMESTAMP_S", "TIMESTAMP"), *rest) for name, kind, *rest in described])
    return [
        column | ({"scale": 0} if kind == "TIMESTAMP_S" else {})
        for column, (_, kind, *_) in zip(columns, described, strict=True)
    ]


def escaping(make_sql):
    """fakesnow puts comments and the names of text columns into its own SQL as they are."""

    def escaped(thing):
        if isinstance(thing, list | tuple):
            return [escaped(each) for each in thing]
        return thing.replace("'", "''") if isinstance(thing, str) else thing

    return lambda *arguments: make_sql(*escaped(arguments))


async def body_of(request):
    body = await request.body()
    return json.loads(gzip.decompress(body) if request.headers.get("Content-Encoding") == "gzip" else body)


def bound(binding):
    """fakesnow reads floats as text and every timestamp as a rounded one in UTC, and fails on decimals."""
    kind, text = binding["type"], binding["value"]
    if text is None:
        return None
    if kind == "REAL" or (kind == "FIXED" and "." in text):
        return float(text) if kind == "REAL" else Decimal(text)
    if kind in ("TIMESTAMP_NTZ", "TIMESTAMP_LTZ"):
        epoch = datetime(1970, 1, 1, tzinfo=UTC if kind == "TIMESTAMP_LTZ" else None)
        return epoch + timedelta(microseconds=int(text) // 1000)
    return from_binding(binding)


def note_change(sql):
    if found := CHANGE.match(sql):
        kept_results.clear()
        name = bare(found["name"])
        last_changes[name] = 0 if found["view"] else time.time_ns()
        if found["view"]:
            definitions[name] = sql
            body = sqlglot.parse_one(sql, read="snowflake").expression
            view_tables[name] = [table.name.upper() for table in body.find_all(exp.Table)]


def bare(name):
    return name.rpartition(".")[2].strip('"').upper()


def last_change(name):
    """fakesnow lacks SYSTEM$LAST_CHANGE_COMMIT_TIME. It rises with each DML on a table, or on what a view reads."""
    return max([last_changes[name], *(last_change(table) for table in view_tables.get(name, ()))])


def answer_last_changes(names):
    if not all(name in last_changes for name in names):
        return refusal("002003", "Object does not exist or not authorized.", "42S02")
    number = {"type": "fixed", "nullable": True, "length": None, "precision": 19, "scale": 0}
    columns = [{"name": f"T{place}", **number} for place in range(len(names))]
    return as_json(columns, [[str(last_change(name)) for name in names]])


def answer_definitions(names):
    """fakesnow lacks GET_DDL too."""
    text = {"type": "text", "nullable": True, "length": 4096, "precision": None, "scale": None}
    columns = [{"name": f"T{place}", **text} for place in range(len(names))]
    return as_json(columns, [[definitions.get(name, f"create or replace TABLE {name} ()") for name in names]])


def refusal(code, message, sqlstate=None):
    return JSONResponse({"success": False, "code": code, "message": message, "data": {"sqlState": sqlstate}})


async def login(request):
    asked = (await body_of(request))["data"]
    state["logins"].append({"user": asked.get("LOGIN_NAME"), "authenticator": asked.get("AUTHENTICATOR")})
    if state["refuse_logins"]:
        return refusal("390100", "Incorrect username or password was specified.")
    if asked.get("AUTHENTICATOR") == "SNOWFLAKE_JWT":
        try:
            jwt.decode(asked["TOKEN"], state["public_key"] or "", algorithms=["RS256"])
        except jwt.PyJWTError:
            return refusal("390144", "JWT token is invalid.")
    answer = json.loads((await server.login_request(request)).body)
    state["last_session"] += 1
    session = session_ids[answer["data"]["token"]] = state["last_session"]
    state["session_parameters"] = asked.get("SESSION_PARAMETERS") or {}
    default_zone = state["user_zones"].get(asked.get("LOGIN_NAME"), "America/Los_Angeles")
    session_zones[session] = (asked.get("SESSION_PARAMETERS") or {}).get("TIMEZONE", default_zone)
    # Connector 5 insists on these.
    answer["data"].update(
        masterToken="master", sessionId=session, validityInSeconds=3600, masterValidityInSeconds=14400
    )
    return JSONResponse(answer)


async def query_in_turn(request):
    """Snowflake makes a second writer wait for the table's lock. DuckDB would let it go on, blind to the first."""
    sql, token = (await body_of(request))["sqlText"].upper(), server.to_token(request)
    clock = asyncio.get_running_loop().time
    if token in ended_tokens:
        return refusal("390111", "Session no longer exists.")
    if sql.startswith("CREATE TABLE IF NOT EXISTS"):
        async with creating:
            return await query(request)
    while sql == "BEGIN" and writer["token"] not in (None, token):
        if writer["idle_since"] and clock() > writer["idle_since"] + ABANDONED_AFTER:
            ended_tokens.add(writer["token"])
            if abandoned := server.sessions.get(writer["token"]):
                abandoned.rollback()
            break
        await asyncio.sleep(0.01)
    if sql == "BEGIN" or writer["token"] == token:
        writer.update(token=token, idle_since=None)
    try:
        return await query(request)
    finally:
        if writer["token"] == token:
            writer.update(token=None if sql in ("COMMIT", "ROLLBACK") else token, idle_since=clock())


def stage_on_this_server(request, statement, upload, presigned=server.gcs_stage_info):
    """Connector 5 needs a region. Unless it is to overwrite, it asks the cloud whether the file is there."""
    upload["overwrite"] = True
    return {**presigned(request, statement, upload), "region": "local"}


async def query(request):
    asked, session = await body_of(request), session_ids[server.to_token(request)]
    sql = asked["sqlText"]
    if session <= state["expired_up_to"]:
        if state["expiry_code"] == "401":
            return Response(status_code=401)
        return refusal(state["expiry_code"], "The token has expired. The user must authenticate again.")
    if cancelled := re.search(r"system\$cancel_all_queries\((\d+)\)", sql, re.IGNORECASE):
        for entry in state["queries"]:
            if entry["session"] == int(cancelled[1]) and entry["status"] == "running":
                entry["status"] = "aborted"
        return canned({"rowtype": [], "chunks": []}, request)
    if sql.upper() == "SHOW PARAMETERS LIKE 'TIMEZONE'":
        text = {"type": "text", "nullable": True, "length": 64, "precision": None, "scale": None}
        columns = [{"name": "key", **text}, {"name": "value", **text}]
        return as_json(columns, [["TIMEZONE", session_zones[session]]], SHOW)
    if sql.upper() in ("COMMIT", "ROLLBACK"):
        return await server.query_request(request)

    bindings = asked.get("bindings") or {}
    entry = {
        "sql": sql,
        "values": [bound(bindings[place]) for place in sorted(bindings, key=int)],
        "tag": json.loads((asked.get("parameters") or {}).get("QUERY_TAG") or "{}"),
        "session": session,
        "status": "running",
    }
    state["queries"].append(entry)
    if state["busy_answers"] > 0:
        state["busy_answers"] -= 1
        entry["status"] = "done"
        return Response(status_code=503)
    if state["refusals"] and sql.startswith(state["refusals"][-1][0]):
        entry["status"], (_, code, sqlstate) = "done", state["refusals"].pop()
        return refusal(code, "The statement was refused.", sqlstate)
    clock = asyncio.get_running_loop().time
    began = clock()
    while state["delay_matching"] in sql and clock() < began + state["delay"] and entry["status"] == "running":
        await asyncio.sleep(0.02)
    if entry["status"] == "aborted":
        return refusal("000604", "SQL execution canceled", "57014")
    try:
        if sql in state["canned"]:
            return canned(state["canned"][sql], request)
        if names := re.findall(r"system\$last_change_commit_time\('([^']*)'\)", sql, re.IGNORECASE):
            return answer_last_changes(list(map(bare, names)))
        if names := re.findall(r"get_ddl\('table', '([^']*)'\)", sql, re.IGNORECASE):
            return answer_definitions(list(map(bare, names)))
        if result := kept_results.get(key := (sql, repr(entry["values"]))):
            entry["status"] = "reused"
            return canned(result, request)
        response = await server.query_request(request)
        note_change(sql)
        if state["kept_chunk_rows"] and (data := json.loads(response.body)["data"]).get("rowsetBase64"):
            kept_results[key] = in_chunks(data)
        # Where fakesnow cannot translate a query it answers 500, which the connector would retry for ever.
        return refusal("001003", "SQL compilation error", "42000") if response.status_code == 500 else response
    finally:
        entry["status"] = "reused" if entry["status"] == "reused" else "done"


def in_chunks(data):
    rows, chunks = pa.ipc.open_stream(base64.b64decode(data["rowsetBase64"])).read_all().combine_chunks(), []
    for batch in rows.to_batches(state["kept_chunk_rows"]):
        with pa.ipc.new_stream(str(path := FOLDER / f"{uuid.uuid4().hex}.arrow"), rows.schema) as writer:
            writer.write_batch(batch)
        chunks.append({"file": path.name, "rows": batch.num_rows, "size": path.stat().st_size})
    return {"rowtype": data["rowtype"], "chunks": chunks}


def canned(result, request):
    """Answer as Snowflake does: the first chunk inline, and an address for each of the others."""
    if "rowset" in result:
        return as_json(result["rowtype"], result["rowset"])
    first, *others = result["chunks"] or [None]
    data = {
        "queryId": str(uuid.uuid4()),
        "queryResultFormat": "arrow",
        "statementTypeId": SELECT,
        "parameters": [{"name": "TIMEZONE", "value": "America/Los_Angeles"}],
        "rowtype": result["rowtype"],
        "total": sum(chunk["rows"] for chunk in result["chunks"]),
        "rowsetBase64": base64.b64encode((FOLDER / first["file"]).read_bytes()).decode() if first else "",
    }
    if others:
        data["chunkHeaders"] = {"x-chunk-key": "key"}
        data["chunks"] = [
            {
                "url": f"{request.base_url}chunks/{chunk['file']}?signature=presigned-secret",
                "rowCount": chunk["rows"],
                "uncompressedSize": chunk["size"],
                "compressedSize": chunk["size"],
            }
            for chunk in others
        ]
    return JSONResponse({"success": True, "data": data})


def as_json(rowtype, rowset, statement_type=SELECT):
    data = {
        "queryId": str(uuid.uuid4()),
        "queryResultFormat": "json",
        "statementTypeId": statement_type,
        "parameters": [{"name": "TIMEZONE", "value": "America/Los_Angeles"}],
        "rowtype": rowtype,
        "rowset": rowset,
        "total": len(rowset),
    }
    return JSONResponse({"success": True, "data": data})


async def chunk(request):
    if state["failing_chunks"] > 0:
        state["failing_chunks"] -= 1
        return Response("Request has expired", status_code=403)
    chunks_in_flight.add(id(request))
    state["most_chunks_at_once"] = max(state["most_chunks_at_once"], len(chunks_in_flight))
    await asyncio.sleep(state["chunk_delay"])
    chunks_in_flight.remove(id(request))
    response = FileResponse(FOLDER / request.path_params["file"])
    response.chunk_size = 1 << 20
    return response


async def control(request):
    state.update(await request.json())
    return Response(json.dumps(state, default=str))


async def execute(request):
    cursor = admin.cursor()
    cursor.execute(sql := (await request.json())["sql"])
    note_change(sql)
    return Response(json.dumps(cursor.fetchall(), default=str))


def end_with_parent():
    sys.stdin.read()
    os._exit(0)


arrow.timestamp_to_sf_struct = masked_timestamps
info_schema.insert_table_comment_sql = escaping(info_schema.insert_table_comment_sql)
info_schema.insert_text_lengths_sql = escaping(info_schema.insert_text_lengths_sql)
FakeSnowflakeCursor._execute = with_constraints
server.describe_as_rowtype = with_whole_seconds
server.from_binding = bound
server.gcs_stage_info = stage_on_this_server
admin = server.shared_fs.connect("DB", "PUBLIC")
routes = [
    Route("/session/v1/login-request", login, methods=["POST"]),
    Route("/session/token-request", lambda _: refusal("390113", "Master token not found."), methods=["POST"]),
    Route("/queries/v1/query-request", query_in_turn, methods=["POST"]),
    Route("/telemetry/send", lambda _: JSONResponse({"success": True}), methods=["POST"]),
    Route("/chunks/{file}", chunk),
    Route("/control", control, methods=["POST"]),
    Route("/execute", execute, methods=["POST"]),
    *server.routes,
]
threading.Thread(target=end_with_parent, daemon=True).start()
# On a busy machine, the usual five seconds can close a connection whose next request has arrived, which costs a try.
config = uvicorn.Config(Starlette(debug=True, routes=routes), log_level="warning", timeout_keep_alive=3600)
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
