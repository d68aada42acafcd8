-- PostgreSQL's commit: the same as SqlStore's, in one round trip and with its plans cached, which prepared
-- statements cannot give behind PgBouncer. `change` is a Change as JSON. A claim starts looking at `since`.
-- Returns NULL on a conflict, or [the claimed row as it was, the drained ids].
CREATE OR REPLACE FUNCTION celery_idem_commit_1(change jsonb, since bigint) RETURNS json
LANGUAGE plpgsql
SET lock_timeout = 400
-- A plan outlives the statistics that it was made from, and a new table looks too small to need its indexes.
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
  stamp varchar COLLATE "C" := change->>0;
  item jsonb;
  key varchar COLLATE "C";
  delta jsonb;
  still_open integer;
  claimed celery_idem_job;
  drained varchar[] := '{}';
BEGIN
  FOR i IN 0 .. jsonb_array_length(change->1) - 1 LOOP
    item := change->1->i;
    key := item->>0;
    delta := item->6;
    IF item->>1 = '' THEN
      INSERT INTO celery_idem_job (id, version, shelf, due, token, data, pending, succeeded, failed, cancelled, duplicates)
      VALUES (key, stamp, item->>2, (item->3)::bigint, item->>4, item->>5,
              (delta->0)::int, (delta->1)::int, (delta->2)::int, (delta->3)::int, (delta->4)::int)
      ON CONFLICT DO NOTHING;
    ELSIF item->>2 = '' THEN
      DELETE FROM celery_idem_job WHERE id = key AND version = item->>1 AND (item->8)::bigint IN (0, due);
    ELSE
      UPDATE celery_idem_job SET
        version = stamp, shelf = item->>2, due = COALESCE(NULLIF((item->3)::bigint, -1), due), token = item->>4, data = item->>5,
        pending = (delta->0)::int + CASE WHEN (item->7)::boolean THEN 0 ELSE pending END,
        succeeded = (delta->1)::int + CASE WHEN (item->7)::boolean THEN 0 ELSE succeeded END,
        failed = (delta->2)::int + CASE WHEN (item->7)::boolean THEN 0 ELSE failed END,
        cancelled = (delta->3)::int + CASE WHEN (item->7)::boolean THEN 0 ELSE cancelled END,
        duplicates = (delta->4)::int + CASE WHEN (item->7)::boolean THEN 0 ELSE duplicates END
      WHERE id = key AND version = item->>1 AND (item->8)::bigint IN (0, due);
    END IF;
    IF NOT FOUND THEN RAISE SQLSTATE 'ID001'; END IF;
  END LOOP;

  FOR i IN 0 .. jsonb_array_length(change->2) - 1 LOOP
    key := change->2->i->>0;
    IF change->2->i->>1 = '' THEN
      PERFORM FROM celery_idem_job WHERE id = key;
      IF FOUND THEN RAISE SQLSTATE 'ID001'; END IF;
    ELSE
      PERFORM FROM celery_idem_job WHERE id = key AND version = change->2->i->>1 FOR UPDATE;
      IF NOT FOUND THEN RAISE SQLSTATE 'ID001'; END IF;
    END IF;
  END LOOP;

  FOR i IN 0 .. jsonb_array_length(change->3) - 1 LOOP
    item := change->3->i;
    IF item->>4 = '' THEN
      DELETE FROM celery_idem_part WHERE owner = item->>0 AND name = item->>1;
    ELSE
      INSERT INTO celery_idem_part (owner, name, tag, place, data)
      VALUES (item->>0, item->>1, item->>2, (item->3)::bigint, item->>4)
      ON CONFLICT (owner, name) DO UPDATE SET tag = excluded.tag, place = excluded.place, data = excluded.data;
    END IF;
  END LOOP;

  FOR i IN 0 .. jsonb_array_length(change->5) - 1 LOOP
    DELETE FROM celery_idem_part
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM celery_idem_part WHERE owner = change->5->>i LIMIT 1000));
  END LOOP;

  item := change->6;
  IF item <> 'null' THEN
    LOOP
      SELECT * INTO claimed FROM celery_idem_job
      WHERE shelf = item->>0 AND due >= since AND NOT EXISTS (SELECT FROM celery_idem_job WHERE id = item->>4)
      ORDER BY due LIMIT 1 FOR UPDATE SKIP LOCKED;
      EXIT WHEN FOUND OR since = 0;
      since := 0;
    END LOOP;
    IF FOUND THEN
      UPDATE celery_idem_job SET version = stamp, shelf = item->>1, token = item->>2, due = (item->3)::bigint
      WHERE id = claimed.id;
    END IF;
  END IF;

  FOR i IN 0 .. jsonb_array_length(change->4) - 1 LOOP
    key := change->4->i->>0;
    delta := change->4->i->1;
    UPDATE celery_idem_job SET
      pending = pending + (delta->0)::int, succeeded = succeeded + (delta->1)::int, failed = failed + (delta->2)::int,
      cancelled = cancelled + (delta->3)::int, duplicates = duplicates + (delta->4)::int
    WHERE id = key RETURNING pending INTO still_open;
    IF (delta->0)::int < 0 AND still_open = 0 THEN
      UPDATE celery_idem_job SET version = stamp, due = due % 4000000000000000 WHERE id = key;
      drained := drained || key;
    END IF;
  END LOOP;

  RETURN json_build_array(CASE WHEN claimed.id IS NOT NULL THEN json_build_array(
    claimed.id, claimed.version, claimed.shelf, claimed.due, claimed.token,
    claimed.pending, claimed.succeeded, claimed.failed, claimed.cancelled, claimed.duplicates, claimed.data
  ) END, drained);
EXCEPTION WHEN SQLSTATE 'ID001' THEN
  RETURN NULL;
END
$$
