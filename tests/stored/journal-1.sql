PRAGMA application_id = 1314406996;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE decisions (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL,          -- the number, a dash and random digits
    time REAL NOT NULL,
    policy TEXT NOT NULL,
    episode TEXT,
    action TEXT NOT NULL,      -- JSON
    probability REAL,          -- for amounts a density, and null if they were not random
    available TEXT,            -- JSON; null if the request ruled nothing out
    features TEXT NOT NULL,    -- JSON, as sent
    candidates TEXT            -- JSON, as sent
);
INSERT INTO "decisions" VALUES(1,'1-36993879c7bc59d7',1.79826950735217952733e+09,'22a83a05c8f5','u1','"email"',0.5,'["call","email"]','{"x":90,"city":"Faro","tags":["new"]}',NULL);
INSERT INTO "decisions" VALUES(2,'2-c072af2da0cb346b',1.79826950775529956815e+09,'29494b932113','u1','"call"',7.99999999999999933386e-01,NULL,'{"x":105}',NULL);
INSERT INTO "decisions" VALUES(3,'3-ff0bb4f5f059983e',1.79826950775566959386e+09,'29494b932113',NULL,'"none"',1.0,'["none"]','{"city":"Porto"}',NULL);
INSERT INTO "decisions" VALUES(4,'4-acc72c00bd28b71d',1.79826950775571942327e+09,'29494b932113',NULL,'"call"',9.99999999999999916733e-02,NULL,'{"x":1}',NULL);
CREATE TABLE policies (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL, -- JSON: its actions, features and columns
    items TEXT NOT NULL        -- its catalogue as Parquet in base64, or empty
);
INSERT INTO "policies" VALUES('22a83a05c8f5','{"learner":"random","actions":{"kind":"choices","labels":["call","email","none"]},"columns":{"action":null,"reward":null,"episode":null,"time":null,"propensity":null,"available":null,"weight":null,"terminal":null,"truncated":null,"max_steps":null,"next_action":null,"end_marker":null,"next_prefix":null,"features":null,"ignore":[],"confounders":[],"categorical":[],"lists":[],"continuous":false,"bounds":null,"action_features":null,"clicked":null,"default_reward":null,"reward_wait":null,"encoding":"utf-8"},"features":{},"spellings":{}}','');
INSERT INTO "policies" VALUES('29494b932113','{"learner":"by hand","actions":{"kind":"choices","labels":["call","email","none"]},"columns":{"action":"offer","reward":"paid","episode":null,"time":null,"propensity":null,"available":"open","weight":null,"terminal":null,"truncated":null,"max_steps":null,"next_action":null,"end_marker":null,"next_prefix":null,"features":null,"ignore":[],"confounders":[],"categorical":[],"lists":[],"continuous":false,"bounds":null,"action_features":null,"clicked":null,"default_reward":null,"reward_wait":null,"encoding":"utf-8"},"features":{"x":"number","city":"label","member":"boolean","joined":"date","tags":"list","likes":"map"},"spellings":{"joined":"%Y-%m-%d"}}','');
CREATE TABLE rewards (
    number INTEGER PRIMARY KEY, -- of the decision
    time REAL NOT NULL,
    reward REAL NOT NULL,
    terminal INTEGER,           -- null if it was not stated
    clicked TEXT
);
INSERT INTO "rewards" VALUES(1,1.79826950735813832285e+09,0.0,NULL,NULL);
INSERT INTO "rewards" VALUES(2,1.79826950777143478388e+09,12.5,1,NULL);
INSERT INTO "rewards" VALUES(3,1.79826950777132773401e+09,-1.0,NULL,NULL);
COMMIT;
