#!/bin/sh
# Says whether a run of bill.sh that was cut short had its effect, for --reconcile-cmd.
# If the ledger cannot be read it gives no verdict, and the outcome stays unknown.
set -eu

month=$(awk -v id="$ONCEWARD_OPERATION_ID" '$1 == id { print $2 }' ledger.txt)
if [ -n "$month" ]; then
	echo completed
	echo "billed $month"
else
	echo retryable
fi
