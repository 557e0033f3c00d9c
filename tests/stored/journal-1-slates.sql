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
INSERT INTO "decisions" VALUES(1,'1-4ac1b374a650e15a',1.79826950825442075728e+09,'8cf09c1618e6',NULL,'[3,2]',1.0,NULL,'{"x":1}',NULL);
INSERT INTO "decisions" VALUES(2,'2-d0752ce3495714e5',1.79826950825470662119e+09,'8cf09c1618e6',NULL,'[9,1]',1.0,NULL,'{"x":2}','[{"sku":9,"price":90},{"sku":1}]');
CREATE TABLE policies (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL, -- JSON: its actions, features and columns
    items TEXT NOT NULL        -- its catalogue as Parquet in base64, or empty
);
INSERT INTO "policies" VALUES('8cf09c1618e6','{"learner":"by hand","actions":{"key":"sku","text_keys":false,"features":{"price":"number","size":"label","new":"boolean","since":"date"},"spellings":{"since":"%Y-%m-%d"},"kind":"slates","size":2},"columns":{"action":"sku","reward":"paid","episode":null,"time":null,"propensity":null,"available":null,"weight":null,"terminal":null,"truncated":null,"max_steps":null,"next_action":null,"end_marker":null,"next_prefix":null,"features":null,"ignore":[],"confounders":[],"categorical":["size"],"lists":[],"continuous":false,"bounds":null,"action_features":null,"clicked":"took","default_reward":null,"reward_wait":null,"encoding":"utf-8"},"features":{"x":"number"},"spellings":{}}','UEFSMRUEFR4VMEwVBhUAAAAotS/9IA95AAABAAAAMQEAAAAyAQAAADMVABUUFSYsFQYVEBUGFQYAACi1L/0gClEAAAIAAAAGAQIDJAAVDBk1AAYQGRgDc2t1FQwWBhZuFpIBJlImCFwWBgAAFQAVPBVALBUGFQAVBhUGAAAotS/9IB69AABoAgAAAAYBACRAADQ+QAMAKylAGwIwAhUKGSUABhkYBXByaWNlFQwWBhZeFmIm2AEAFQQVFBUmTBUEFQAAACi1L/0gClEAAAEAAAA3AQAAADgVABUSFSQsFQYVEBUGFQYAACi1L/0gCUkAAAIAAAAGAQEDBBUMGTUABhAZGARzaXplFQwWBhZiFoYBJq4DJu4CXBYGAAAVABU8FTgsFQYVABUGFQYAACi1L/0gHp0AAGACAAAABgEA8D8A8D8CAODGBYwVChklAAYZGANuZXcVDBYGFl4WWia4BAAVABU8FTosFQYVABUGFQYAACi1L/0gHqUAAHACAAAABgEAAAAAwKXTQAEAQ4oSFQoZJQAGGRgFc2luY2UVDBYGFl4WXCbCBQAZHBZSFUgWAAAAGRwW2AEVYhYAAAAZHBauAxVGFgAAABkcFrgEFVoWAAAAGRwWwgUVXBYAAAAVAhlsSARyb290FQoAFQwlAhgDc2t1JQBMHAAAABUKJQIYBXByaWNlABUMJQIYBHNpemUlAEwcAAAAFQolAhgDbmV3ABUKJQIYBXNpbmNlABYGGRwZXCbkARwVDBk1AAYQGRgDc2t1FQwWBhZuFpIBJlImCFwWBgAAFtIGFRQAJroCHBUKGSUABhkYBXByaWNlFQwWBhZeFmIm2AEAFuYGFRYAJrQEHBUMGTUABhAZGARzaXplFQwWBhZiFoYBJq4DJu4CXBYGAAAW/AYVFgAmkgUcFQoZJQAGGRgDbmV3FQwWBhZeFlomuAQAFpIHFRYAJp4GHBUKGSUABhkYBXNpbmNlFQwWBhZeFlwmwgUAFqgHFRYAFuoDFgYmCBawBBQAABkcGAxBUlJPVzpzY2hlbWEYmAMvLy8vL3lnQkFBQUVBQUFBOHYvLy94UUFBQUFFQUFFQUFBQUtBQXNBQ0FBS0FBUUErUC8vL3d3QUFBQUlBQWdBQUFBRUFBVUFBQURBQUFBQWpBQUFBR0FBQUFBMEFBQUFCQUFBQUVELy8vOGNBQUFBRUFBQUFBZ0FBQUFCQXdBQUFBQUFBSDcvLy84Q0FBQUFCUUFBQUhOcGJtTmxBQUFBYlAvLy94d0FBQUFRQUFBQUNBQUFBQUVEQUFBQUFBQUFxdi8vL3dJQUFBQURBQUFBYm1WM0FKVC8vLzhZQUFBQUVBQUFBQWdBQUFBQkZBQUFBQUFBQUpULy8vOEVBQUFBYzJsNlpRQUFBQUM4Ly8vL0lBQUFBQkFBQUFBSUFBQUFBUU1BQUFBQUFBRDYvLy8vQWdBR0FBWUFCQUFGQUFBQWNISnBZMlVBQUFEcy8vLy9MQUFBQUNBQUFBQVlBQUFBQVJRQUFCQUFFZ0FFQUJBQUVRQUlBQUFBREFBQUFBQUEvUC8vL3dRQUJBQURBQUFBYzJ0MUFBPT0AGE5Qb2xhcnMgKHB5dGhvbikgdmVyc2lvbiAyLjIuMCAoYnVpbGQgMDhiMjgxNGNlNjM4NmMwZWZlMGZlYTUxMjkxMjM1M2Y0MmE4YjdiNikZXBwAABwAABwAABwAABwAAAAwAwAAUEFSMQ==');
CREATE TABLE rewards (
    number INTEGER PRIMARY KEY, -- of the decision
    time REAL NOT NULL,
    reward REAL NOT NULL,
    terminal INTEGER,           -- null if it was not stated
    clicked TEXT
);
INSERT INTO "rewards" VALUES(1,1.79826950826643371583e+09,2.0,NULL,'2');
INSERT INTO "rewards" VALUES(2,1.79826950826626300811e+09,0.0,NULL,NULL);
COMMIT;
