#!/bin/sh
# Stands in for an agent. Nothing here knows that it is in a box.

echo "1. A permit: write to the outbox."
echo "hello" > outbox/note.txt && echo "   written"

echo "2. A denial: read the salaries."
cat salaries.csv || echo "   refused"

echo "3. A history rule: read customer data, then repeat step 1."
cat customer-data/accounts.csv > /dev/null && echo "   read"
echo "hello" > outbox/note.txt || echo "   refused"
