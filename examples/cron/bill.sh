#!/bin/sh
# Bills a month, for "onceward run" to guard. The file ledger.txt stands for a payment provider.
# Set TROUBLE to "down" or "crash" to see what each does to the key.
set -eu
month=$1

if [ "${TROUBLE:-}" = down ]; then
	echo "the provider is down, and nothing was billed" >&2
	exit 75
fi

# The operation ID goes with the effect, so that billed.sh can look it up.
echo "$ONCEWARD_OPERATION_ID $month" >>ledger.txt

if [ "${TROUBLE:-}" = crash ]; then
	kill -KILL $$
fi
echo "billed $month"
