<?php
require __DIR__ . '/common.php';
session_start();
$_SESSION['seen'] = $article = (int) $_GET['article'];
echo json_decode(file_get_contents(HOME . "/app/languages/{$_GET['language']}/messages.json"))->hello;
require HOME . "/app/plugins/{$_GET['plugin']}/" . ucfirst($_GET['plugin']) . '.php';

$key = md5("$article {$_GET['language']}");
$cached = HOME . '/data/cache/' . substr($key, 0, 2) . "/$key.html";
if (!is_file($cached) || filemtime($cached) < time() - 10) {
    is_dir(dirname($cached)) || @mkdir(dirname($cached));
    $draft = tempnam(HOME . '/data/cache', 'draft');
    file_put_contents($draft, str_repeat("<p>Article $article</p>", 20 + $article));
    rename($draft, $cached);
}
readfile($cached);
