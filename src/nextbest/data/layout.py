"""The columns that every part of a Log has beside its features, and the limits on input.

Rows are sorted by episode and step, and a row's successor is always the row below it. A row whose
ACTION is null is only a state: it is there to be a successor. kinds.py says how features are held.
"""

import re

import polars as pl

ROW = "@row"  # position in the source, for messages
EPISODE = "@episode"  # the lowest ROW of the episode
PLACE = "@place"  # once diagnosed: the episode's place in an order that follows its contents
STEP = "@step"  # decisions made before this row, in its episode
TIME = "@time"  # a number that orders rows
ACTION = "@action"  # an index into the labels; an array of amounts; for slates, a list of indices
AVAILABLE = "@available"  # a list of indices, or null where every action is available
CLICKED = "@clicked"  # slates only: the index of the item taken, or null
ITEM = "@item"  # of Log.items where items have no key: each one's record, as JSON
LOGGED = "@logged"  # of Log.items: how often the whole table took or showed each
REWARD = "@reward"  # higher is better: with --minimize, it is the column's negative
METRIC = "@metric "  # and a name from --metrics: a number for each decision, in its own sign
GROUP = "@group "  # and a name from --segments or --protected: its cells, in their own type
UNIT = "@unit"  # only with units: the lowest ROW of the unit, or once diagnosed its lowest PLACE
PROPENSITY = "@propensity"  # null throughout where the log has none
WEIGHT = "@weight"
LOST = "@lost"  # only while reading and weighting: the outcome is blank for good, or censored
# Only where outcomes went unseen: how far the true mean of its action's rewards may lie below and
# above the seen one.
SLACK = ("@slack down", "@slack up")
TERMINAL = "@terminal"  # this decision really ended its episode
LEARNED = "@learned"  # a transition: terminal, or linked to the row below

# Names that users' columns cannot have: these, the readers' working ones, and Polars' patterns.
RESERVED = re.compile(
    r"@(row|episode|step|time|action|available|clicked|reward|propensity|weight|terminal|learned"
    r"|broken|candidates|cut|ended|ends|item|key|logged|named|own|pile|position|record|taken|unit"
    r"|place|waiting|lost|censored"
    r"|(group|journal|keep|metric|next|slack) .*)|\^.*\$|\*"
)

EVERY_ACTION = pl.lit(None, pl.List(pl.Int32))  # as AVAILABLE holds it


# Limits on input, well above real use. docs/reference/data.md states them.
MOST_COLUMNS = 10_000
MOST_ACTIONS = 5_000  # without --action-features
MOST_SHOWN = 100  # items in a slate
MOST_CELL_BYTES = 2_000_000
MOST_LINE_BYTES = 16_000_000
MOST_NESTING = 16
MOST_COUNTED = 50_000_000  # cases, by --count

MOST_EXACT = 2**53  # from here on, a float no longer holds every integer
