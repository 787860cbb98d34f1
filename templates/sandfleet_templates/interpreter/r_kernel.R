# Runs R cells in the global environment. Its own names are in another, which sees only R's base.
Sys.unsetenv("SANDFLEET_KERNEL")
ATOMIC <- 4000  # a pipe never mixes a write of up to 4096 bytes with another's
LONGEST_ERROR <- 512 * 1024
requests <- file("/proc/self/fd/7", "r", raw = TRUE)
out <- file("/proc/self/fd/1", "wb", raw = TRUE)
err <- file("/proc/self/fd/2", "wb", raw = TRUE)
mark <- NULL
cwd <- ""
given <- character()

decode <- function(field) {
  bytes <- charToRaw(field)
  at <- which(bytes == charToRaw("\\"))
  digit <- function(places) match(bytes[places], charToRaw("0123456789ABCDEF")) - 1
  bytes[at] <- as.raw(digit(at + 2) * 16 + digit(at + 3))
  text <- rawToChar(bytes[!seq_along(bytes) %in% c(at + 1, at + 2, at + 3)])
  Encoding(text) <- "UTF-8"
  text
}

as_json <- function(text) {
  text <- gsub("([\\\\\"])", "\\\\\\1", iconv(enc2utf8(text), "UTF-8", "UTF-8", sub = "?"), perl = TRUE)
  for (code in 1:31) text <- gsub(intToUtf8(code), sprintf("\\u%04x", code), text, fixed = TRUE)
  paste0("\"", text, "\"")
}

send <- function(pipe, ...) suspendInterrupts({
  flush(stdout())
  bytes <- charToRaw(paste0("\002", paste(as_json(c(...)), collapse = "\t"), "\003"))
  for (start in seq(1, length(bytes), ATOMIC)) {
    writeBin(c(mark, bytes[start:min(start + ATOMIC - 1, length(bytes))], as.raw(10)), pipe)
    flush(pipe)
  }
})

plots <- file.path(tempdir(), "plots")
devices <- integer()
options(warn = 1, device = function(...) {
  dir.create(plots, showWarnings = FALSE, recursive = TRUE)
  grDevices::png(file.path(plots, sprintf("%04d-%%04d.png", length(devices))), 840, 630, res = 120)
  devices <<- c(devices, grDevices::dev.cur())
})

show_plots <- function() {
  for (device in intersect(devices, grDevices::dev.list())) grDevices::dev.off(device)
  devices <<- integer()
  for (path in list.files(plots, full.names = TRUE)) {
    lines <- system2("base64", shQuote(path), stdout = TRUE)
    unlink(path)
    send(out, "display", "image/png", paste(lines, collapse = ""))
  }
}

set_variables <- function(values) {
  Sys.unsetenv(as.character(names(values)[is.na(values)]))
  if (any(!is.na(values))) do.call(Sys.setenv, as.list(values[!is.na(values)]))
}

variables <- function(fields, kind) {
  fields <- substring(fields[startsWith(fields, kind)], 2, .Machine$integer.max)
  structure(sub("^[^=]*=", "", fields), names = sub("(?s)=.*", "", fields, perl = TRUE))
}

# Only what has changed since the last cell is set, so that the cells' own changes stay.
enter <- function(folder, now) {
  if (folder != cwd && folder != getwd()) {
    dir.create(folder, showWarnings = FALSE, recursive = TRUE)
    setwd(folder)
  }
  cwd <<- folder
  changed <- Filter(function(name) !identical(given[name], now[name]), union(names(given), names(now)))
  set_variables(structure(now[changed], names = changed))
  given <<- now
}

run <- function(code, count) {
  expressions <- parse(text = code, srcfile = sprintf("<cell %s>", count), encoding = "UTF-8")
  for (number in seq_along(expressions)) {
    found <- withVisible(eval(expressions[[number]], globalenv()))
    # From the global environment, so that the cells' own methods are found.
    lines <- if (found$visible) utils::capture.output(eval(quote(base::print(value)), found, globalenv()))
    kind <- if (number == length(expressions)) "value" else "display"
    if (length(lines)) send(out, kind, "text/plain", paste(lines, collapse = "\n"))
  }
}

describe <- function(error) {
  value <- substr(paste(conditionMessage(error), collapse = "\n"), 1, LONGEST_ERROR)
  call <- deparse(conditionCall(error))[1]
  where <- if (call == "NULL" || grepl("^(eval\\(expressions|parse\\(text = code)", call)) "" else paste(" in", call)
  c("Error", value, sprintf("Error%s: %s\n", where, value))
}

interrupted <- function(...) c("Interrupted", "the cell was interrupted", "Interrupted: the cell was interrupted\n")

suspendInterrupts(while (length(line <- readLines(requests, 1))) {
  fields <- vapply(strsplit(line, ",", fixed = TRUE)[[1]], decode, "", USE.NAMES = FALSE)
  if (is.null(mark)) {
    mark <- charToRaw(fields[1])
    send(out, "ready")
  }
  tryCatch(allowInterrupts(Sys.sleep(0.001)), interrupt = interrupted)  # one that came too late for the last cell
  own <- variables(fields[-(1:4)], "c")
  hidden <- character()
  failure <- tryCatch({
    enter(fields[4], variables(fields[-(1:4)], "e"))
    if (length(own)) hidden <- Sys.getenv(names(own), NA, names = TRUE)
    set_variables(own)
    allowInterrupts(run(fields[3], fields[2]))
    NULL
  }, error = describe, interrupt = interrupted)
  failure <- tryCatch({ show_plots(); failure }, error = describe, interrupt = interrupted)
  set_variables(hidden)
  send(err, "end")
  send(out, "end", failure)
})
