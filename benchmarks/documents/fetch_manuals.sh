#!/bin/sh
# Fetch the manuals from Debian 12's packages: fetch_manuals.sh FOLDER. Needs apt-get, dpkg and groff.
# FOLDER/manuals is for manuals.jsonl and FOLDER/manuals-tuning for manuals-tuning.jsonl.
set -e
mkdir -p "$1/packages" "$1/manuals/postgresql" "$1/manuals-tuning/sqlite"
cd "$1/packages"
apt-get download curl postgresql-doc-15 debian-policy rsync wget sqlite3-doc
for package in *.deb; do dpkg -x "$package" .; done
manual() { zcat "usr/share/man/man1/$1.1.gz" | groff -man -t -Tutf8 -P-cbou 2>/dev/null; }

manual curl > ../manuals/curl.txt
cp usr/share/doc/postgresql-doc-15/html/runtime-config-*.html ../manuals/postgresql
zcat usr/share/doc/debian-policy/policy.pdf.gz > ../manuals/debian-policy.pdf

manual rsync > ../manuals-tuning/rsync.txt
manual wget > ../manuals-tuning/wget.txt
for page in limits pragma rescode; do cp "usr/share/doc/sqlite3/$page.html" ../manuals-tuning/sqlite; done
zcat usr/share/doc/debian-policy/fhs/fhs-3.0.pdf.gz > ../manuals-tuning/fhs.pdf
