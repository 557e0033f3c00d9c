PRAGMA application_id = 1314406996;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE answers (                -- for a repeat of a request with the caller's own id
    number INTEGER PRIMARY KEY,
    available TEXT NOT NULL,    -- JSON, as sent
    answer TEXT NOT NULL        -- JSON
);
INSERT INTO "answers" VALUES(1,'null','{"id":"order-1","action":"a","probability":1.0,"scores":{},"policy":"99cc6f1ac100","arm":"control"}');
CREATE TABLE archives (               -- the oldest decisions, moved out to Parquet
    last INTEGER PRIMARY KEY,   -- the number of the last that the file holds
    file TEXT NOT NULL          -- from the journal's folder
);
CREATE TABLE arms (
    number INTEGER PRIMARY KEY,
    arm TEXT NOT NULL,          -- policy or control
    control TEXT NOT NULL,      -- the id of the control's policy, or caller
    share REAL NOT NULL,        -- of episodes that the control gets
    other REAL                  -- the other arm's probability of this action, if it is known
);
INSERT INTO "arms" VALUES(1,'control','caller',0.5,0.5);
INSERT INTO "arms" VALUES(2,'policy','caller',0.5,0.0);
INSERT INTO "arms" VALUES(3,'policy','caller',0.5,1.0);
CREATE TABLE decisions (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL,          -- the caller's own, or the number, a dash and random digits
    time REAL NOT NULL,
    policy TEXT NOT NULL,
    episode TEXT,
    action TEXT NOT NULL,      -- JSON
    probability REAL,          -- for amounts a density, and null if they were not random
    available TEXT,            -- JSON; null if the request ruled nothing out
    features TEXT NOT NULL,    -- JSON, as sent
    candidates TEXT            -- JSON, as sent
);
INSERT INTO "decisions" VALUES(1,'order-1',1.79837122160787105562e+09,'99cc6f1ac100',NULL,'"a"',1.0,NULL,'{"x":1}',NULL);
INSERT INTO "decisions" VALUES(2,'2-564175a6fcdc5aca',1.79837122160813975332e+09,'99cc6f1ac100',NULL,'"b"',0.5,NULL,'{"x":2}',NULL);
INSERT INTO "decisions" VALUES(3,'3-9efa2ceedb77df13',1.79837122160819363591e+09,'99cc6f1ac100',NULL,'"a"',0.5,NULL,'{"x":3}',NULL);
CREATE TABLE metrics (
    number INTEGER PRIMARY KEY,
    metrics TEXT NOT NULL       -- JSON: names and numbers, as they stand
);
INSERT INTO "metrics" VALUES(1,'{"late":1.0}');
CREATE TABLE own_ids (id TEXT PRIMARY KEY, number INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "own_ids" VALUES('order-1',1);
CREATE TABLE policies (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL, -- JSON: its actions, features and columns
    items TEXT NOT NULL        -- its catalogue as Parquet in base64, or empty
);
INSERT INTO "policies" VALUES('99cc6f1ac100','{"learner":"random","actions":{"kind":"choices","labels":["a","b"]},"columns":{"action":null,"reward":null,"episode":null,"time":null,"propensity":null,"available":null,"weight":null,"terminal":null,"truncated":null,"max_steps":null,"next_action":null,"end_marker":null,"next_prefix":null,"features":null,"ignore":[],"confounders":[],"categorical":[],"lists":[],"continuous":false,"bounds":null,"action_features":null,"clicked":null,"default_reward":null,"reward_wait":null,"encoding":"utf-8"},"features":{},"spellings":{}}','');
CREATE TABLE revisions (              -- all that was sent for a reward that was replaced or added to
    number INTEGER NOT NULL,
    time REAL NOT NULL,
    mode TEXT NOT NULL,         -- first, replace or add
    event TEXT,
    reward REAL NOT NULL,
    terminal INTEGER,
    clicked TEXT,
    metrics TEXT,
    UNIQUE (number, event)
);
INSERT INTO "revisions" VALUES(1,1.79837122168633460998e+09,'first',NULL,5.0,NULL,NULL,NULL);
INSERT INTO "revisions" VALUES(1,1.79837122168667745596e+09,'add','fee',2.0,NULL,NULL,'{"late":1.0}');
CREATE TABLE rewards (
    number INTEGER PRIMARY KEY, -- of the decision
    time REAL NOT NULL,         -- when the first came
    reward REAL NOT NULL,       -- as it stands, after any revisions
    terminal INTEGER,           -- null if it was not stated
    clicked TEXT
);
INSERT INTO "rewards" VALUES(1,1.79837122168633460998e+09,7.0,NULL,NULL);
INSERT INTO "rewards" VALUES(2,1.79837122168679356577e+09,3.0,NULL,NULL);
COMMIT;
