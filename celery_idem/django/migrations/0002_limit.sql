-- The steps of stores/limiting.py for one LimiterChange. The commit calls it, and its settings hold here too.
-- Returns [the woken jobs, the reminders], or NULL if the take is refused.
CREATE OR REPLACE FUNCTION celery_idem_limit_2(change jsonb, stamp varchar) RETURNS jsonb
LANGUAGE plpgsql
AS $$
DECLARE
  never CONSTANT bigint := 4000000000000000;
  limiter varchar COLLATE "C" := change->>0;
  now bigint := change->>1;
  job varchar COLLATE "C" := change->>5;
  stored text;
  was_due bigint;
  queued integer;
  placed integer;
  state bigint[] := translate(change->>2, '[]', '{}')::bigint[];
  rules bigint[] := state;
  capacity bigint;
  gap bigint;
  lead bigint;
  next_place bigint := 0;
  next_start bigint := 0;
  last_place bigint;
  lanes text := '';
  has_new_lane boolean := false;
  old_tag varchar;
  old_place bigint;
  lane varchar;
  room bigint;
  number integer := 0;
  next_due bigint;
  woken jsonb[] := '{}';
BEGIN
  LOOP
    SELECT data, due, pending, succeeded INTO stored, was_due, queued, placed
    FROM celery_idem_jobs WHERE id = limiter FOR UPDATE;
    EXIT WHEN FOUND;
    INSERT INTO celery_idem_jobs (
      id, version, index_name, due, token, data, started, pending, succeeded, failed, cancelled, duplicates, joined,
      task, queue, state, error
    ) VALUES (limiter, stamp, 'upkeep|||["celery_idem.limiter",""]', never, '', '', 0, 0, 0, 0, 0, 0, 0, '', '', '', '')
    ON CONFLICT DO NOTHING;
  END LOOP;

  IF stored ~ '^(?:-?[0-9]{1,16},){7}\n' THEN
    state := string_to_array(rtrim(split_part(stored, E'\n', 1), ','), ',');
    lanes := substr(stored, strpos(stored, E'\n') + 1);
  END IF;
  IF change->>3 = 'false' THEN rules := state[1:4]; END IF;
  capacity := rules[1];
  gap := rules[2];
  lead := rules[3];
  last_place := GREATEST(state[7], now);
  IF last_place - now < 10000000 THEN now := last_place; END IF;
  IF gap > 0 AND state[5] <> 0 THEN next_place := LEAST(state[5] + gap - state[2], now + gap + lead + 10000000); END IF;
  IF gap > 0 AND state[6] <> 0 THEN next_start := LEAST(state[6] + gap - state[2], now + gap + lead + 10000000); END IF;
  FOR i IN 0 .. jsonb_array_length(change->4) - 1 LOOP
    IF strpos(E'\n' || lanes, E'\n' || (change->4->>i) || E'\n') = 0 THEN
      lanes := lanes || (change->4->>i) || E'\n';
      has_new_lane := true;
    END IF;
  END LOOP;

  IF job <> '' THEN
    SELECT tag INTO old_tag FROM celery_idem_parts WHERE owner = limiter AND name = job;
    IF old_tag IS DISTINCT FROM 'placed' THEN
      IF queued > 0 THEN RETURN NULL; END IF;
      last_place := last_place + 1;
      placed := placed + 1;
      INSERT INTO celery_idem_parts (owner, name, tag, place, data) VALUES (limiter, job, 'placed', last_place, '1')
      ON CONFLICT (owner, name) DO UPDATE SET tag = 'placed';
    END IF;
    IF (capacity > 0 AND placed > capacity) OR (gap > 0 AND now < next_start - lead) THEN RETURN NULL; END IF;
    IF gap > 0 THEN next_start := GREATEST(next_start, now) + gap; END IF;
  END IF;

  FOR i IN 0 .. jsonb_array_length(change->6) - 1 LOOP
    job := change->6->>i;
    DELETE FROM celery_idem_parts WHERE owner = limiter AND name = job RETURNING tag INTO old_tag;
    IF old_tag = 'queued' THEN queued := GREATEST(queued - 1, 0); END IF;
    IF old_tag = 'placed' THEN placed := GREATEST(placed - 1, 0); END IF;
  END LOOP;

  FOR i IN 0 .. jsonb_array_length(change->7) - 1 LOOP
    job := change->7->i->>0;
    SELECT tag, place INTO old_tag, old_place FROM celery_idem_parts WHERE owner = limiter AND name = job;
    old_place := COALESCE(NULLIF((change->7->i->>1)::bigint, 0), old_place);
    IF old_place IS NULL THEN last_place := last_place + 1; END IF;
    IF old_tag IS DISTINCT FROM 'queued' THEN queued := queued + 1; END IF;
    IF old_tag = 'placed' THEN placed := GREATEST(placed - 1, 0); END IF;
    INSERT INTO celery_idem_parts (owner, name, tag, place, data)
    VALUES (limiter, job, 'queued', COALESCE(old_place, last_place), '1')
    ON CONFLICT (owner, name) DO UPDATE SET tag = excluded.tag, place = excluded.place;
  END LOOP;

  room := LEAST(queued, 1000, NULLIF(capacity, 0) - placed);
  IF gap > 0 THEN
    next_place := LEAST(GREATEST(next_place, next_start, now), GREATEST(next_start, now) + placed::numeric * gap);
    room := CASE WHEN now + lead < next_place THEN 0 ELSE LEAST(room, (now + lead - next_place) / gap + 1) END;
  END IF;
  IF room > 0 THEN
    FOR job IN SELECT name FROM celery_idem_parts WHERE tag = 'queued' AND owner = limiter ORDER BY place LIMIT room LOOP
      UPDATE celery_idem_jobs
      SET version = stamp, index_name = 'ready' || substr(index_name, 5), due = GREATEST(due, now + number)
      WHERE id = job AND left(index_name, 5) = 'held|' RETURNING index_name INTO lane;
      IF FOUND THEN woken := woken || jsonb_build_array(job, lane); ELSE PERFORM FROM celery_idem_jobs WHERE id = job; END IF;
      IF FOUND THEN
        UPDATE celery_idem_parts SET tag = 'placed' WHERE owner = limiter AND name = job;
        placed := placed + 1;
      ELSE
        DELETE FROM celery_idem_parts WHERE owner = limiter AND name = job;
      END IF;
      number := number + 1;
    END LOOP;
    queued := CASE WHEN number < room THEN 0 ELSE queued - number END;
    next_place := next_place + number * gap;
  END IF;

  next_due := CASE
    WHEN queued > 0 AND (capacity = 0 OR placed < capacity) THEN GREATEST(now, next_place - lead)
    WHEN queued + placed > 0 THEN never ELSE next_start END;
  IF queued > 0 AND rules[4] = 0 AND strpos(lanes, E'\n') < length(lanes) THEN
    next_due := LEAST(
      next_due, (change->>8)::bigint, CASE WHEN has_new_lane THEN now WHEN change->>9 = 'false' THEN was_due END
    );
  END IF;
  IF queued + placed = 0 AND next_due <= now THEN
    DELETE FROM celery_idem_jobs WHERE id = limiter;
  ELSE
    UPDATE celery_idem_jobs SET
      version = stamp, due = next_due, pending = queued, succeeded = placed,
      data = array_to_string(rules || ARRAY[next_place, next_start, last_place], ',') || E',\n' || lanes
    WHERE id = limiter;
  END IF;
  RETURN jsonb_build_array(woken, CASE
    WHEN queued > 0 AND next_due NOT IN (never, was_due) THEN jsonb_build_array(jsonb_build_array(limiter, next_due))
    ELSE '[]' END);
END
$$
