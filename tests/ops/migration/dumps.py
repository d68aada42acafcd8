"""Reads and writes the raw keys and rows of format 1, through neither release's code."""

import gzip
import json
from pathlib import Path

FOLDER = Path(__file__).parent
TABLES = {
    "job": "id,version,shelf,due,token,pending,succeeded,failed,cancelled,duplicates,data",
    "part": "owner,name,tag,place,data",
    "hint": "shelf,sent,seen,touched,pace",
    "outbox": "id,name,entry",
}


def read(store):
    """The fixture for "redis", or for any of the SQL stores."""
    return json.loads(gzip.decompress((FOLDER / f"{'redis' if store == 'redis' else 'sql'}.json.gz").read_bytes()))


def dump_tables(connection):
    with connection.cursor() as cursor:
        return {
            table: cursor.execute(f"SELECT {columns} FROM celery_idem_{table} ORDER BY 1,2").fetchall()
            for table, columns in TABLES.items()
        }


def load_tables(connection, tables):
    with connection.cursor() as cursor:
        for table, rows in tables.items():
            cursor.execute(f"DELETE FROM celery_idem_{table}")
            for first in range(0, len(rows), 80):
                some = rows[first : first + 80]
                marks = ",".join([f"({','.join(['%s'] * len(rows[0]))})"] * len(some))
                values = [value for row in some for value in row]
                cursor.execute(f"INSERT INTO celery_idem_{table} ({TABLES[table]}) VALUES {marks}", values)


def dump_keys(client, prefix):
    """Each key without its prefix, with its type and value. The client has to decode its replies."""
    readers = {
        "string": client.get,
        "hash": client.hgetall,
        "set": lambda key: sorted(client.smembers(key)),
        "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True, score_cast_func=lambda s: int(float(s)))),
    }
    keys = sorted(client.scan_iter(f"{{{prefix}}}:*", 5000))
    return {key.partition("}:")[2]: [kind := client.type(key), readers[kind](key)] for key in keys}


def load_keys(client, prefix, keys):
    with client.pipeline(transaction=False) as pipe:
        writers = {
            "string": pipe.set,
            "hash": lambda key, value: pipe.hset(key, mapping=value),
            "set": lambda key, value: pipe.sadd(key, *value),
            "zset": pipe.zadd,
        }
        for key, (kind, value) in keys.items():
            writers[kind](f"{{{prefix}}}:{key}", value)
        pipe.execute()
