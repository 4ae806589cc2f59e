"""Choose which rows of a dirty data set a topic classifier should be trained on."""

import json
import sys


# EVOLVE-BLOCK-START
def keep(rows):
    """Return the indices of the rows to keep. A row is {"text": str, "label": 0 to 3}."""
    return [i for i, row in enumerate(rows) if len(row["text"].split()) >= 3]


# EVOLVE-BLOCK-END

if __name__ == "__main__":
    print(json.dumps(keep(json.load(sys.stdin))))
