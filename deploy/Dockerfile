# An image of the proxy with nothing in it but the static binary. Its context is the folder that
# holds that binary, and deploy/README.md has the steps.

# With no shell, this is how to get an empty folder.
FROM scratch AS folders
WORKDIR /empty
COPY onceward /onceward

FROM scratch
COPY --from=folders --chown=65532:65532 /empty /data
# Large bodies wait in temporary files.
COPY --from=folders --chown=65532:65532 /empty /tmp
COPY --from=folders /onceward /usr/local/bin/onceward

ENV PATH=/usr/local/bin \
    ONCEWARD_DB=/data/keys.db \
    ONCEWARD_LISTEN=:8080 \
    ONCEWARD_MONITOR_LISTEN=127.0.0.1:9464 \
    ONCEWARD_LOCK_WAIT=5m
USER 65532:65532
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=10s --start-period=1m CMD ["onceward", "health"]
ENTRYPOINT ["onceward"]
CMD ["proxy"]
