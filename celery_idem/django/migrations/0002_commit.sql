-- PostgreSQL's commit: the same as SqlStore's, in one round trip and with its plans cached, which prepared
-- statements cannot give behind PgBouncer. `change` is a Change as JSON, and `labels` has the task, queue, state and
-- error of each index that it writes to. A claim starts looking at `since`, and then once more at `lowest`.
-- Returns [NULL, the claimed row as it was, the drained ids, what each limiter reports]. On a conflict it returns [the
-- rows that hold the keys of new rows] if there are any, and otherwise NULL. On a refusal, it returns [who refused].
CREATE OR REPLACE FUNCTION celery_idem_commit_2(change jsonb, labels jsonb, since bigint, lowest bigint) RETURNS json
LANGUAGE plpgsql
SET lock_timeout = 400
-- A plan outlives the statistics that it was made from, and a new table looks too small to need its indexes.
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET enable_hashjoin = off SET enable_mergejoin = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
  stamp varchar COLLATE "C" := change->>0;
  writes jsonb := change->1;
  item jsonb;
  label jsonb;
  key varchar COLLATE "C";
  delta jsonb;
  number integer;
  new_rows integer := 0;
  claimed record;
  taken json;
  drained varchar[] := '{}';
  reports jsonb[] := '{}';
BEGIN
  FOR i IN 0 .. jsonb_array_length(writes) - 1 LOOP
    item := writes->i;
    IF item->>1 = '' THEN  -- New rows come last.
      new_rows := jsonb_array_length(writes) - i;
      EXIT;
    END IF;
    key := item->>0;
    IF item->>2 = '' THEN
      DELETE FROM celery_idem_jobs
      WHERE id = key AND version = item->>1 AND (item->9)::bigint IN (0, due) AND (item->10)::bigint IN (-1, joined);
    ELSE
      delta := item->6;
      label := labels->(item->>2);
      UPDATE celery_idem_jobs SET
        version = stamp, index_name = item->>2, due = COALESCE(NULLIF((item->3)::bigint, -1), due), token = item->>4,
        data = item->>5, job_key = NULLIF(item->>7, ''), started = (item->8)::bigint,
        pending = pending + (delta->0)::int, succeeded = succeeded + (delta->1)::int, failed = failed + (delta->2)::int,
        cancelled = cancelled + (delta->3)::int, duplicates = duplicates + (delta->4)::int,
        joined = joined + (delta->5)::int, queue = label->>1, state = label->>2, error = label->>3,
        ended_at = CASE WHEN (label->4)::boolean THEN to_timestamp((item->3)::float8 / 1e6::float8) END
      WHERE id = key AND version = item->>1 AND (item->9)::bigint IN (0, due) AND (item->10)::bigint IN (-1, joined);
    END IF;
    IF NOT FOUND THEN RAISE SQLSTATE 'ID001'; END IF;
  END LOOP;

  IF new_rows > 0 THEN
    INSERT INTO celery_idem_jobs (
      id, version, index_name, due, token, data, job_key, started, pending, succeeded, failed, cancelled, duplicates,
      joined, task, queue, state, error, sent_at, ended_at
    )
    SELECT
      w->>0, stamp, w->>2, (w->3)::bigint, w->>4, w->>5, NULLIF(w->>7, ''), (w->8)::bigint,
      (d->0)::int, (d->1)::int, (d->2)::int, (d->3)::int, (d->4)::int, (d->5)::int, l->>0, l->>1, l->>2, l->>3,
      to_timestamp(NULLIF((w->12)::float8, 0) / 1e6::float8),
      CASE WHEN (l->4)::boolean THEN to_timestamp((w->3)::float8 / 1e6::float8) END
    FROM (SELECT w, w->6 AS d, labels->(w->>2) AS l FROM jsonb_array_elements(writes) w WHERE w->>1 = '' OFFSET 0) new
    ON CONFLICT DO NOTHING;
    GET DIAGNOSTICS number = ROW_COUNT;
    IF number < new_rows THEN
      SELECT json_agg(json_build_array(
        id, version, index_name, due, token, pending, succeeded, failed, cancelled, duplicates, joined, data, job_key, started
      )) INTO taken
      FROM jsonb_array_elements(writes) w JOIN celery_idem_jobs ON job_key = w->>7 WHERE w->>1 = '' AND version <> stamp;
      RAISE SQLSTATE 'ID001';
    END IF;
  END IF;

  FOR i IN 0 .. jsonb_array_length(change->2) - 1 LOOP
    key := change->2->i->>0;
    IF change->2->i->>1 = '' THEN
      PERFORM FROM celery_idem_jobs WHERE id = key;
      IF FOUND THEN RAISE SQLSTATE 'ID001'; END IF;
    ELSIF change->4 @> jsonb_build_array(jsonb_build_array(key)) THEN
      -- Two commits that shared the lock on a row would deadlock when both add to its counts.
      PERFORM FROM celery_idem_jobs WHERE id = key AND version = change->2->i->>1 FOR UPDATE;
      IF NOT FOUND THEN RAISE SQLSTATE 'ID001'; END IF;
    ELSE
      PERFORM FROM celery_idem_jobs WHERE id = key AND version = change->2->i->>1 FOR SHARE;
      IF NOT FOUND THEN RAISE SQLSTATE 'ID001'; END IF;
    END IF;
  END LOOP;

  IF change->3 <> '[]' THEN
    INSERT INTO celery_idem_parts (owner, name, tag, place, data)
    SELECT p->>0, p->>1, p->>2, (p->3)::bigint, p->>4 FROM jsonb_array_elements(change->3) p WHERE p->>4 <> ''
    ON CONFLICT (owner, name) DO UPDATE SET tag = excluded.tag, place = excluded.place, data = excluded.data;
    GET DIAGNOSTICS number = ROW_COUNT;
    IF number < jsonb_array_length(change->3) THEN
      FOR item IN SELECT p FROM jsonb_array_elements(change->3) p WHERE p->>4 = '' LOOP
        DELETE FROM celery_idem_parts WHERE owner = item->>0 AND name = item->>1;
      END LOOP;
    END IF;
  END IF;

  FOR i IN 0 .. jsonb_array_length(change->5) - 1 LOOP
    DELETE FROM celery_idem_parts
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM celery_idem_parts WHERE owner = change->5->>i LIMIT 1000));
  END LOOP;

  IF change->>9 <> '' THEN
    DELETE FROM celery_idem_outbox_entries WHERE name = change->>9;
    IF NOT FOUND THEN
      taken := '"outbox"';
      RAISE SQLSTATE 'ID001';
    END IF;
    -- A crash that lost this commit would bring the entry back, and the commit that claims a job waits for this one.
    SET LOCAL synchronous_commit = off;
  END IF;

  FOR i IN 0 .. jsonb_array_length(change->8) - 1 LOOP
    item := celery_idem_limit_2(change->8->i, stamp);
    IF item IS NULL THEN
      taken := to_json(change->8->i->>0);
      RAISE SQLSTATE 'ID001';
    END IF;
    reports := array_append(reports, item);
  END LOOP;

  item := change->6;
  IF item <> 'null' THEN
    LOOP
      SELECT id, json_build_array(
        id, version, index_name, due, token, pending, succeeded, failed, cancelled, duplicates, joined, data, job_key, started
      ) AS whole INTO claimed
      FROM celery_idem_jobs
      WHERE index_name = item->>0 AND due >= since AND NOT EXISTS (SELECT FROM celery_idem_jobs WHERE id = item->>4)
      ORDER BY due LIMIT 1 FOR UPDATE SKIP LOCKED;
      EXIT WHEN FOUND OR since <= lowest;
      since := lowest;
    END LOOP;
    IF FOUND THEN
      taken := claimed.whole;
      UPDATE celery_idem_jobs SET
        version = stamp, index_name = item->>1, token = item->>2, due = (item->3)::bigint, state = 'STARTED',
        started = COALESCE(NULLIF(started, 0), (item->5)::bigint)
      WHERE id = claimed.id;
    END IF;
  END IF;

  FOR i IN 0 .. jsonb_array_length(change->4) - 1 LOOP
    key := change->4->i->>0;
    delta := change->4->i->1;
    UPDATE celery_idem_jobs SET
      pending = pending + (delta->0)::int, succeeded = succeeded + (delta->1)::int, failed = failed + (delta->2)::int,
      cancelled = cancelled + (delta->3)::int, duplicates = duplicates + (delta->4)::int, joined = joined + (delta->5)::int
    WHERE id = key RETURNING pending INTO number;
    IF (delta->0)::int < 0 AND number = 0 THEN
      UPDATE celery_idem_jobs SET version = stamp, due = due % 4000000000000000 WHERE id = key;
      drained := drained || key;
    END IF;
  END LOOP;

  RETURN json_build_array(NULL, taken, drained, reports);
EXCEPTION WHEN SQLSTATE 'ID001' THEN
  RETURN CASE WHEN taken IS NOT NULL THEN json_build_array(taken) END;
END
$$;

-- What has fallen due lately, whatever its index. Only scans under an old snapshot use it; see scans.py.
CREATE INDEX IF NOT EXISTS celery_idem_jobs_timed ON celery_idem_jobs (due)
WHERE split_part(index_name, '|', 1) IN ('ready', 'later', 'backoff', 'running', 'parked', 'upkeep')
  AND due < 4000000000000000
